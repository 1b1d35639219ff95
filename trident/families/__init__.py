"""Model families. Each subpackage is one built-in family; the modules define and find them."""
