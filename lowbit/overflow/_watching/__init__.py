"""What `watch` knows about trouble, for every framework.

A backend measures each operation's operands and result (`measure`). From those alone, `origins`
says whether trouble began there, and `flow` what became of trouble that came in. The `ledger`
keeps the findings, and the `report` presents them, in its `wording` and with `advice`.
"""
