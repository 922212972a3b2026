"""`opstudy report --cluster`: run the same studies on every host of a Dask cluster.

`client.py` runs where the command was typed, and `host.py` on each host. `shipping.py` chooses the files to send, and
`receiving.py` stores what comes back.
"""
