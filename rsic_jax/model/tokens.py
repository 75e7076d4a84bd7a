"""The special token ids that every vocabulary starts with."""

# Decoding requires EOS to be the largest: every id above it is a word.
PAD, BOS, UNK, EOS = range(4)

NO_CONCEPT = PAD  # the concept id of a token that names nothing
