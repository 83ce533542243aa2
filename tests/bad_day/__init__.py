"""What goes wrong in production, on the real servers: nothing is lost and nothing stalls."""
