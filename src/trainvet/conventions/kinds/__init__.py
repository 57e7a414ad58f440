"""What each field of a sample or a batch is: an image, boxes, token ids and so on.

The user's word counts first, then the field's type, then what the model does with it. The rest
is guessed from names, shapes and values: first the inputs, each by itself, and then what describes
them. So a grid of integers is a class mask beside an image of its size.
"""
