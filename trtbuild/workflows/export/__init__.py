"""`trtbuild export`: a build's files as another tool takes them."""
