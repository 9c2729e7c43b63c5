"""What all models share: scaling, boundary padding, transfer between dimensions, model files and export."""
