FROM @IMAGE@

WORKDIR /app
COPY numbers.txt .
