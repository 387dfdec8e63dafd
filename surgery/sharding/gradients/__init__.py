"""Summing the gradients of weights over the ranks: once for each backward pass, in buckets.

Until then each rank has a *term*, and the gradient is the mean of the terms over all ranks that hold the same
values of the weight. So a gradient that is complete already is its own term, a rank's contribution to a sum
over ``n`` ranks counts ``n`` times, and the mean over replicas needs no step of its own.
"""
