"""The trainable layers and their memory modes."""
