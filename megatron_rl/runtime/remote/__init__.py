"""Use an object that lives in another process, and that may be impossible to pickle.

`server.py` lends the object, `proxies.py` borrows it, and `values.py` pickles what they exchange.
`containers.py` and `constants.py` keep the identity of the objects that exist on both sides.
"""
