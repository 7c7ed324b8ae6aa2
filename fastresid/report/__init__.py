"""Figure style, panels and the HTML page. Knows no verb."""
