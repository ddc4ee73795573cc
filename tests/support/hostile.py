"""A name that means something to HTML, Markdown, DOT and a terminal."""

NASTY = 'a"</script><img src=x onerror=alert(1)>|*\\&amp;\x1b[2J\x9b\nb'
