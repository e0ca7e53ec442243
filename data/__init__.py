"""From files to batches: sources, decoding, views and loading."""

if __name__ == "data":  # imported by its bare name, in a checkout
    import checkout

    checkout.serve_bare_names()
