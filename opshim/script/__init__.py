"""Running an unedited script on a chosen device. `opshim run` and `opshim audit` share this."""
