"""Tables, text and plots. Nothing here knows what a result means."""
