"""Wide results that are not computed at once, so that what narrows them again can run in chunks of tokens.

A *stretch* starts at a matrix product that widens its input, and goes on through operations that treat each
token by itself. One that narrows the result, such as the next product or a loss, runs the stretch in chunks.
Any other use runs it whole, as the model would have.
"""
