def letters(completions, **columns):
    return [sum(map(str.isalpha, messages[0]["content"])) / 6 for messages in completions]
