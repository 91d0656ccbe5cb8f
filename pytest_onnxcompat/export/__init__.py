"""The torch side: arguments, eager reference, exporters and probes."""
