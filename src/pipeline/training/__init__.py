"""The modelling stages, ensemble selection and the error model."""
