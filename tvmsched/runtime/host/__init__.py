"""This package gives the runtime this machine's cores, threads, memory and native code."""
