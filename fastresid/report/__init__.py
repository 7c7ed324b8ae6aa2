"""Figure style, panels and the HTML page. Knows no verb, and loads Matplotlib and Jinja only when it draws."""
