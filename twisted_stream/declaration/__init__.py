"""What an app declares, checked as it is declared. No I/O."""
