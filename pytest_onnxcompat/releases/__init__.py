"""Other releases of a package than the installed one, kept in folders of their own."""
