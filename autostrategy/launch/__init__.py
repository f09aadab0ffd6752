"""Starting ranks, joining those that another launcher has started, and ending them with their launcher."""
