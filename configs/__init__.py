"""The settings: their flags, sections, defaults and recipes. Nothing here imports torch."""

if __name__ == "configs":  # imported by its bare name, in a checkout
    import checkout

    checkout.serve_bare_names()
