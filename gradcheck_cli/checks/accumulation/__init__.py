"""Does a backward that fills `.grad` itself add to what is there?"""
