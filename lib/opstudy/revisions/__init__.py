"""`Variant(revision=...)`: a variant's workers run against the repository as it stood at a git revision.

In the caller, `repository.py` finds the revision, `laying_out.py` writes its files, and `substituting.py` keeps today's
code out of the pickles. In a worker, `old_tree.py` leads imports to those files, `loading.py` takes the pickles' names
from them, and `watching.py` refuses whatever reaches today's files all the same.
"""
