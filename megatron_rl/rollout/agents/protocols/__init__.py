"""The three HTTP protocols that agents speak, each translated to and from a chat request."""
