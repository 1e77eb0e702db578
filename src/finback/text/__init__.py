"""Between text and tokens: templates on the way in, thoughts, answers and stops on the way out."""
