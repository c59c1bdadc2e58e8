"""Sources of draft tokens. A drafter only proposes trees; the step itself verifies them."""
