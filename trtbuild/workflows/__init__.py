"""What the commands do. Each composes builds."""
