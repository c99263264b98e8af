"""What `drift` knows about lost accuracy, for every framework.

A backend runs a function wide and narrow, and keeps a sample of each result. `gaps` says how far
two samples are apart, and `results` the same of what the runs returned. From those, `analysis`
finds the operations that added the error, and the `report` presents them.
"""
