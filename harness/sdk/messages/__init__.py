"""Messages as data: their declaration, and the compiled code that packs and unpacks them."""
