"""What joins data and models: the commands, training, evaluation, reports and exports."""

if __name__ == "engine":  # imported by its bare name, in a checkout
    import checkout

    checkout.serve_bare_names()
