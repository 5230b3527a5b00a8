"""``torch.save`` archives that are replaced whole, mapped when read, and checked for damage.

A zip's own CRCs cover its entries, but not its headers or padding. So we add a seal: a zip comment with the CRC of the
whole archive as it would be without one. Other readers, ``torch.load`` among them, ignore the comment.
"""
