import stand_in_card

stand_in_card.install()
