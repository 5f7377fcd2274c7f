"""The rules that Optax already has exactly. Only a check of their arguments is added."""

import optax

from optax_ext.first_order.rule import checked

sgd = checked(optax.sgd)
rmsprop = checked(optax.rmsprop)
adam = checked(optax.adam)
nadam = checked(optax.nadam)
adamax = checked(optax.adamax)
