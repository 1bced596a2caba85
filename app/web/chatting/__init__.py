"""The Chat and Compare tabs, which run models in the page's own process."""
