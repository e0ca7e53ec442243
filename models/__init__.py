"""Networks, losses and pretraining methods. They know nothing of files or logs."""

if __name__ == "models":  # imported by its bare name, in a checkout
    import checkout

    checkout.serve_bare_names()
