# The default options on the built-in demo log.
data: Demo
