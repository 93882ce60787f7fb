from tools.performance import pages

for path, content in pages().items():
    path.write_text(content)
