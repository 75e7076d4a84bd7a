"""The layers that turn backbone features into the decoder's input."""
