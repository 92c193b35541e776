"""The daemons and the command line, built on the kvtransfer library."""
