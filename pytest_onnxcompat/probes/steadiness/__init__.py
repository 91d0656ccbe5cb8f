"""Whether eager torch's result on a candidate is steady: unmoved by rounding errors and ties."""
