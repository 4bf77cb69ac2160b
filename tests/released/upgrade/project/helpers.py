"""Release 1 did not look into this file. It is part of the fixture: tests edit only copies of it."""


def scale(number):
    return number * 2


def side(number):
    return "left" if number % 2 else "right"
