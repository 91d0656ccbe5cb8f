"""The steps of a model that carries state from call to call, as eager torch takes them."""
