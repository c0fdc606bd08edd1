"""One `Model` protocol over the providers' wire protocols."""
