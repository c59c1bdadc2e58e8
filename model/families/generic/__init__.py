"""Any other decoder: Transformers' own modelling code, around our attention and our cache."""
