"""The observers that come with callsheet, apart from the record."""
