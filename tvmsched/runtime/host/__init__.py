"""Provides this machine's cores, threads, memory and native code to the rest of the runtime."""
