"""Methods that shorten training by using a data subset or a pretrained model."""
