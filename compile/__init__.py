"""The engine, which works on a built model from outside: compilation, replay, quantisation and sampling."""
