"""The same join in other stream processors, as their users would write it: one JSON span a record, keyed by service.

Each keeps a request's milestones in fault-tolerant state until its first token, and then writes its TTFT and queue
wait to an output topic. They get the rows in order of time, so none has to sort them.
"""
