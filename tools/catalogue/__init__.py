"""Makes configs/catalogue.json from releases.yaml in this folder: `make catalogue`."""
