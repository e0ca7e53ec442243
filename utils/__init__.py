"""Plumbing that knows nothing of images or runs."""

if __name__ == "utils":  # imported by its bare name, in a checkout
    import checkout

    checkout.serve_bare_names()
