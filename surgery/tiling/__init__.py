"""Running the calls that one method makes to another on different ranks, without knowing the model.

The outer method runs up to three times:

1. A *dry run* on shapes alone finds the calls, their costs, and which depend on which.
2. Each rank runs it to *compute* its own calls, and is handed *phantoms* for the others: fake tensors, which
   have a shape and no values.
3. With the results shared, it runs once more to *assemble* them, as it would have on one device.
"""
